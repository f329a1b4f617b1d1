"""Narrowing and transfer: the only code that changes a tensor's dtype or device on its way to and from the learner."""
