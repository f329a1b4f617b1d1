"""`make_collector`: TorchRL's collectors, with the actor and the batch each in its place."""
