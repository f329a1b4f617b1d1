"""The names that TorchRL has removed, and what it has in their place."""

from __future__ import annotations

import re

NEW_NAMES = {
    "SyncDataCollector": "collectors.Collector",
    "aSyncDataCollector": "collectors.AsyncCollector",
    "MultiSyncDataCollector": "collectors.MultiSyncCollector",
    "MultiaSyncDataCollector": "collectors.MultiAsyncCollector",
    "DataCollectorBase": "collectors.BaseCollector",
    "DistributedDataCollector": "collectors.distributed.DistributedCollector",
    "DistributedSyncDataCollector": "collectors.distributed.DistributedSyncCollector",
    "RPCDataCollector": "collectors.distributed.RPCCollector",
    "BinaryDiscreteTensorSpec": "data.Binary",
    "BoundedTensorSpec": "data.Bounded",
    "CompositeSpec": "data.Composite",
    "DiscreteTensorSpec": "data.Categorical",
    "LazyStackedCompositeSpec": "data.StackedComposite",
    "LazyStackedTensorSpec": "data.Stacked",
    "MultiDiscreteTensorSpec": "data.MultiCategorical",
    "MultiOneHotDiscreteTensorSpec": "data.MultiOneHot",
    "NonTensorSpec": "data.NonTensor",
    "OneHotDiscreteTensorSpec": "data.OneHot",
    "UnboundedContinuousTensorSpec": "data.UnboundedContinuous",
    "UnboundedDiscreteTensorSpec": "data.UnboundedDiscrete",
    "exploration_mode": "envs.exploration_type",
    "set_exploration_mode": "envs.set_exploration_type",
    "RandomPolicy": "modules.RandomPolicy",
    "LSTMNet": "modules.LSTMModule",
    "LogReward": "trainers.LogScalar",
    "Recorder": "trainers.LogValidationReward",
}
_MISSING = re.compile(r"cannot import name '(\w+)' from 'torchrl\b|module 'torchrl\b[\w.]*' has no attribute '(\w+)'")


def new_name(error: Exception) -> tuple[str, str] | None:
    """The cause and the repair, if `error` is about a name that TorchRL has removed."""
    found = _MISSING.match(str(error)) if isinstance(error, ImportError | AttributeError) else None
    if found is None or (old := found[1] or found[2]) not in NEW_NAMES:
        return None
    module, _, name = f"torchrl.{NEW_NAMES[old]}".rpartition(".")
    return f"TorchRL no longer has {old} there. Its place is taken by {module}.{name}.", f"from {module} import {name}"
