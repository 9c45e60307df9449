"""FSDP2: each process keeps a share of every weight, gradient and moment.

Twins of the models are built on the meta device, sharded, and filled with their own rows alone.
The policy itself stays an ordinary model with hollow weights, which are filled only to sample:
processes decode for different lengths of time, so no collective may be involved.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from graftwork.learner.engine import Engine
from graftwork.model import multimodal, quantised
from graftwork.model.adapters import is_adapted, unwrapped
from graftwork.model.casts import decoder_layers
from graftwork.model.hardware import DTYPES
from graftwork.model.network import Network
from graftwork.model.scorer import Scorer
from graftwork.model.storage import hollow, share_of
from graftwork.model.tensor_files import Read
from graftwork.processes.group import Processes


class Shards(nn.Module):
    """The sharded `twins` of some models.

    Embeddings and heads are whole during every pass, since processes call the heads different
    numbers of times. So trained ones belong to this module, FSDP's root, and frozen ones are not
    sharded at all.
    """

    def __init__(
        self,
        models: Mapping[str, Any],
        changing: Mapping[str, Collection[str]],
        precision: str,
        device: torch.device,
        processes: Processes,
        has_media: bool = False,
    ) -> None:
        super().__init__()
        self._units = partial(_units, has_media=has_media)
        self.originals, self.device, self.processes = models, device, processes
        self.dtype = None if precision == "fp32" else DTYPES[precision]
        """In which weights are gathered, if not their own."""
        borrowers = [name for name in models if _can_borrow(models[name], models["policy"])]
        packed: dict[Tensor, Any] = {}
        for model in models.values():
            quantised.as_plain_parameters(model, packed)
        whole: set[nn.Parameter] = set()
        self.twins = {name: self._twin(name, changing, whole) for name in models}
        self.sharded = nn.ModuleList(m for name, m in self.twins.items() if name not in borrowers)

        policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        mesh = init_device_mesh(device.type, (processes.count,))
        for twin in self.sharded:
            for unit in self._units(twin):
                fully_shard(unit, mesh=mesh, mp_policy=policy)
        fully_shard(self, mesh=mesh, mp_policy=policy, ignored_params=whole)
        self.to_empty(device=device)
        for name in models:
            if name in borrowers:
                self._borrow(name)
            else:
                self._fill(name)
        for model in models.values():  # which unmaps their files
            for weight in model.parameters():
                weight.data, weight.share = (
                    hollow(weight, self.gathered_dtype(weight), device),
                    None,
                )
            _copy_buffers(model, model, device)

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()

    def gathered_dtype(self, weight: Tensor) -> torch.dtype:
        return self.dtype if self.dtype and weight.is_floating_point() else weight.dtype

    def _twin(
        self, name: str, changing: Mapping[str, Collection[str]], whole: set[nn.Parameter]
    ) -> Any:
        """An empty one. Its weights that stay whole are added to `whole`, and are not on the meta
        device, from which `to_empty` would untie them."""
        model, memo = self.originals[name], {}
        in_units = {weight for unit in self._units(model) for weight in unit.parameters()}
        for key, weight in model.named_parameters():
            changes = key in changing.get(name, ())
            stays = not (changes or weight in in_units or _loaded_share(weight) is not None)
            dtype = torch.float32 if changes else weight.dtype
            if stays and key in changing.get("policy", ()):  # a reference rounds as the policy does
                dtype = self.gathered_dtype(weight)
            empty = torch.empty(weight.shape, dtype=dtype, device=self.device if stays else "meta")
            memo[id(weight)] = nn.Parameter(empty, weight.requires_grad)
            if stays:
                whole.add(memo[id(weight)])
        return copy.deepcopy(model, memo)

    @torch.no_grad()
    def _fill(self, name: str) -> None:
        model, twin = self.originals[name], self.twins[name]
        for key, weight in model.named_parameters():
            if not isinstance(target := twin.get_parameter(key), DTensor):
                target.copy_(weight)
            elif (share := _loaded_share(weight)) is not None:
                target.to_local().copy_(share)
            else:
                target.to_local().copy_(share_of(weight, self.processes))
        _copy_buffers(model, twin, self.device)

    def _borrow(self, name: str) -> None:
        """Let an adapter's reference use the policy's shards, and hold only its own adapter."""
        model, twin, lender = self.originals[name], self.twins[name], self.twins["policy"]
        shared = {*self.originals["policy"].parameters()}
        for key, module in model.named_modules():
            own = twin.get_submodule(key)
            if any(weight in shared for weight in module.parameters(recurse=False)):
                own._parameters = lender.get_submodule(key)._parameters  # which FSDP keeps current
                continue
            for leaf, weight in module.named_parameters(recurse=False):
                rounded = weight.data.to(self.gathered_dtype(weight))  # as the policy's will be
                setattr(
                    own,
                    leaf,
                    nn.Parameter(rounded.to(self.device, torch.float32, copy=True), False),
                )
        _copy_buffers(model, twin, self.device)
        layers, lent = (decoder_layers(multimodal.backbone_of(m)) for m in (twin, lender))
        for layer, (unit, following) in zip(layers, pairwise([*lent, None]), strict=True):
            layer.register_forward_pre_hook(partial(_gather, unit, following))
            layer.register_forward_hook(partial(_release, unit), always_call=True)


def _loaded_share(weight: Tensor) -> Tensor | None:
    return getattr(weight, "share", None)


def _gather(unit: Any, following: Any, *_: Any) -> None:
    unit.unshard()
    if following is not None:
        following.unshard(async_op=True)


def _release(unit: Any, *_: Any) -> None:
    unit.reshard()


def _can_borrow(model: Any, policy: Any) -> bool:
    """Whether it is frozen, and each module has only the policy's weights or none of them."""
    if model is policy or not is_adapted(model) or any(p.requires_grad for p in model.parameters()):
        return False
    shared = {*policy.parameters()}
    kinds = [{p in shared for p in m.parameters(recurse=False)} for m in model.modules()]
    return {True} in kinds and {True, False} not in kinds


def _units(model: Any, *, has_media: bool) -> list[nn.Module]:
    """What is gathered at once. In a run without images, a tower never is. In one with them, it is
    whole as the embeddings are, since processes call it different numbers of times."""
    towers = () if has_media else multimodal.towers(unwrapped(model)).values()
    called = [tower for tower in towers if not isinstance(tower, nn.ModuleList | nn.ModuleDict)]
    return [*reversed(decoder_layers(multimodal.backbone_of(model))), *called]


def _copy_buffers(source: nn.Module, target: nn.Module, device: torch.device) -> None:
    for name, buffer in list(source.named_buffers(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        target.get_submodule(owner)._buffers[leaf] = buffer.to(device)


class Sharded(Engine):
    is_sharded = True
    strategy = "fsdp"

    def __init__(self, scorer: Scorer, shards: Shards, *, gives_policy_back: bool) -> None:
        """`scorer` has the twins. A policy that the user passed in gets its weights back."""
        self._shards, self._gives_policy_back = shards, gives_policy_back
        self._reshard()
        super().__init__(scorer)
        scorer.through, scorer.in_lockstep = shards, True
        self.policy = Network(shards.originals["policy"], like=scorer.networks["policy"])
        for network in scorer.networks.values():
            network.max_over_ranks = lambda calls: max(scorer.processes.gather(calls))
            if shards.dtype is not None:  # it expects fp32 weights
                network.cpu_linear = None

    def _reshard(self) -> None:
        """After a pass without gradients, the root is whole."""
        for module in self._shards.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def update(self, *, apply: bool) -> None:
        self._reshard()
        super().update(apply=apply)

    @contextmanager
    def loading(self) -> Iterator[None]:
        self._reshard()
        yield

    def whole(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def placed(self, whole: Tensor, parameter: Any) -> Tensor:
        if whole.shape != parameter.shape:
            return super().placed(whole, parameter)
        share = torch.empty_like(parameter, dtype=whole.dtype, requires_grad=False)
        share.to_local().copy_(share_of(whole, self.scorer.processes))  # type: ignore[attr-defined]
        return share

    @contextmanager
    def gathered(self, *, trained_only: bool = False) -> Iterator[Network]:
        """To sample, in the precision of the passes; with `trained_only`, to save, in fp32."""
        hollows = {}
        try:
            for name, weight in self.policy.model.named_parameters():
                if weight.requires_grad or not trained_only:
                    hollows[weight], share = weight.data, self.parameters["policy"][name].detach()
                    is_cast = isinstance(share, DTensor) and not trained_only
                    dtype = self._shards.gathered_dtype(share) if is_cast else share.dtype
                    weight.data = self.whole(share.to(dtype))
            yield self.policy
        finally:
            for weight, stand_in in hollows.items():
                weight.data = stand_in

    def on_main_reading(self, function: Callable[[Read], None]) -> None:
        """The main process names each tensor that it wants, and all gather that one."""
        processes, model = self.scorer.processes, self.policy.model
        names = {weight: name for name, weight in model.named_parameters()}
        tensors = {
            name: self.parameters["policy"][names[tensor]] if tensor in names else tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
        }

        def read(name: str) -> Tensor:
            processes.gather(name)
            return self.whole(tensors[name])

        def take_part() -> None:
            if not processes.is_main:
                while name := processes.gather("")[0]:
                    self.whole(tensors[name])
                return
            try:
                function(read)
            finally:
                processes.gather("")

        processes.on_all(take_part)

    def release(self) -> Any:
        if not self._gives_policy_back:
            return None
        for name, weight in self.policy.model.named_parameters():
            weight.data = self.whole(self.parameters["policy"][name]).cpu()
        return self.policy.model.cpu()
