"""Which tensors of a checkpoint become which weights of a transformers class, and the way back."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from rlx.errors import UserError
from rlx.models.stored import StoredModel

log = logging.getLogger(__name__)

_NAMES_SHOWN = 8


@dataclass
class WeightSource:
    """A `WeightSource` names the tensors of a checkpoint that some of a module's weights are loaded from.

    That is mostly one tensor for one weight, but transformers also fuses several tensors into one, and splits one up.
    """

    weights: list[str]
    is_converted: bool
    tensors: list[str] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)  # if it is converted, the converter's pattern for each tensor


class WeightMap:
    """A `WeightMap` matches a checkpoint's tensors to a module's weights.

    It is made from names and shapes alone, so that every backend can check a checkpoint before it loads it.

    `blank` is the module on the meta device. `may_add` names the weights that the checkpoint need not have.
    """

    def __init__(self, blank: Any, stored: StoredModel, may_add: Collection[str] = ()) -> None:
        self.blank, self.stored = blank, stored
        self._state: dict[str, Tensor] = blank.state_dict(keep_vars=True)
        self.sources: dict[str, WeightSource] = {}  # by the name of each weight that is loaded
        self.unused: list[str] = []  # the tensors that the class does not load
        self._match_tensors()
        by_tensor = defaultdict(list)
        for name, tensor in self._state.items():
            by_tensor[id(tensor)].append(name)
        self.ties = [names for names in by_tensor.values() if len(names) > 1]
        absent = [names[0] for names in by_tensor.values() if not any(name in self.sources for name in names)]
        self.added = [name for name in absent if name in may_add]
        missing = [name for name in absent if name not in may_add and not self._is_computed(name)]
        self.random = missing if stored.model.allow_missing_weights else []
        self._check([] if self.random else missing)

    def name_leftovers(self) -> None:
        """Say which weights are not in the files, and which tensors of the files are not in the model."""
        if self.random:
            _warn_once(f"{self.stored.name} lacks weights, which start at random: {_summary(self.random)}.")
        if self.unused:
            fate = "A model with a new head leaves them out" if self.added else "Training passes them on unchanged"
            _warn_once(
                f"{self.stored.name} holds tensors that {type(self.blank).__name__} does not use, so they are not "
                f"trained: {_summary(self.unused)} ({len(self.unused)} in all). {fate}."
            )

    def check_ties(self) -> None:
        """Refuses tied weights that differ in the files, for backends that tie them as the config says."""
        for names in self.ties:
            tensors = [self.sources[name].tensors[0] for name in names if name in self.sources]
            for other in tensors[1:]:
                if not torch.equal(self.stored.tensors[tensors[0]][...], self.stored.tensors[other][...]):
                    raise UserError(
                        f"{self.stored.name} ties {other} to {tensors[0]}, and they differ. "
                        "Set model.config_overrides.tie_word_embeddings=false."
                    )

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Undoes what transformers does when it loads. Of weights that are tied, one is enough.

        A tensor that has its name in the checkpoint already, such as one expert's matrix, passes as it is.
        """
        waiting: dict[str, Tensor] = {}
        tied_names = {name for names in self.ties for name in names}
        tied: dict[str, Tensor] = {}
        for name, tensor in weights:
            if name in tied_names:
                tied[name] = tensor
            if source := self.sources.get(name):
                waiting[name] = tensor
                if all(part in waiting for part in source.weights):
                    yield from self._revert(source, {part: waiting.pop(part) for part in source.weights})
            elif name in self.added or name in self.random or name in self.stored.tensors:
                yield name, tensor
        for names in self.ties:
            given = [name for name in names if name in tied]
            for name in names:
                if given and name not in given and name in self.sources:
                    yield from self._revert(self.sources[name], {name: tied[given[0]]})
                elif name in given and name not in self.sources and len(given) > 1:  # it has been untied
                    yield name, tied[name]

    def _match_tensors(self) -> None:
        """Follows transformers' loader, whose report leaves out what a class is known to pass over."""
        conversions = get_model_conversion_mapping(self.blank)
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        targets = {pattern: entry.target_patterns for entry in converters for pattern in entry.source_patterns}
        prefix = self.blank.base_model_prefix
        for tensor in sorted(self.stored.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(tensor, renamings, converters, prefix, self._state)
            if name not in self._state and tensor in self._state:
                name, pattern = tensor, None
            if name not in self._state or (name in self.sources and pattern is None):
                self.unused.append(tensor)
                continue
            if name not in self.sources:
                parts = [name.replace(targets[pattern][0], part) for part in targets[pattern]] if pattern else [name]
                source = WeightSource([part for part in parts if part in self._state], is_converted=pattern is not None)
                self.sources |= dict.fromkeys(source.weights, source)
            self.sources[name].tensors.append(tensor)
            if pattern:
                self.sources[name].patterns.append(pattern)
        self.blank._weight_conversions = [entry for entry in conversions if entry.was_used()]

    def _is_computed(self, name: str) -> bool:
        """Return whether it is a constant that the class makes itself, such as a table of positions."""
        patterns = self.blank._keys_to_ignore_on_load_missing or ()
        return not self._state[name].requires_grad and any(re.search(pattern, name) for pattern in patterns)

    def _check(self, absent: list[str]) -> None:
        model = self.stored.name
        missing = list(self._expected(absent))
        mismatches = []
        for name, source in self.sources.items():
            if name != source.weights[0]:
                continue
            expected = self._expected(source.weights) if source.is_converted else {name: self._state[name].shape}
            if len(expected) > len(source.tensors):
                missing += [key for key in expected if not any(key.endswith(tensor) for tensor in source.tensors)]
            elif len(expected) < len(source.tensors):
                mismatches.append(f"{name} is made of {len(source.tensors)} tensors and should be of {len(expected)}")
            else:
                for tensor, key in zip(sorted(source.tensors), sorted(expected), strict=True):
                    if (shape := self.stored.tensors[tensor].shape) != expected[key]:
                        mismatches.append(f"{tensor} is {list(shape)} and should be {list(expected[key])}")
        suspects = "its config.json" + (" or model.config_overrides" if self.stored.model.config_overrides else "")
        if missing:
            others = f" It has {_summary(self.unused)}, for which that class has no place." if self.unused else ""
            raise UserError(
                f"{model} lacks weights of {type(self.blank).__name__}, which would stay random: {_summary(missing)}."
                f"{others}\nName a complete copy of the model, or correct {suspects}."
            )
        if mismatches:
            more = f", and {len(mismatches) - 3} more do not fit" if len(mismatches) > 3 else ""
            raise UserError(
                f"The weights of {model} do not fit {type(self.blank).__name__}: {'; '.join(mismatches[:3])}{more}.\n"
                f"Correct {suspects}."
            )

    def _expected(self, weights: list[str]) -> dict[str, torch.Size]:
        """Return the names and shapes of the tensors that these weights are loaded from."""
        blanks = {name: torch.empty(self._state[name].shape, device="meta") for name in weights}
        return {name: tensor.shape for name, tensor in revert_weight_conversion(self.blank, blanks).items()}

    def _revert(self, source: WeightSource, weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """transformers' names for the parts may have another prefix than the checkpoint's, but have its order."""
        parts = revert_weight_conversion(self.blank, weights) if source.is_converted else weights
        return zip(sorted(source.tensors), (parts[name] for name in sorted(parts)), strict=True)


def _summary(names: Iterable[str]) -> str:
    """Names that differ only in their numbers become one, and are cut to their first parts until few are left."""
    groups: dict[str, list[list[str]]] = defaultdict(list)
    names = sorted(names, key=dot_natural_key)
    for depth in range(max(name.count(".") for name in names) + 1, 0, -1):
        groups.clear()
        for name in names:
            parts = re.sub(r"(?<=\.)\d+(?=\.)", "*", name).split(".")
            groups[".".join(parts[:depth])].append(name.split("."))
        if len(groups) <= _NAMES_SHOWN:
            break
    shown = [_pattern(members) for members in groups.values()]
    return ", ".join(shown[:_NAMES_SHOWN]) + (", and more" if len(shown) > _NAMES_SHOWN else "")


def _pattern(names: list[list[str]]) -> str:
    """Returns one name for all those given, with a star where they differ."""
    parts = [column[0] if len(set(column)) == 1 else "*" for column in zip(*names, strict=False)]
    return re.sub(r"\.\*\.\*.*", ".*", ".".join(parts))


@functools.cache
def _warn_once(message: str) -> None:
    """The policy, the reference and the engine of a process load the same files."""
    log.warning("%s", message)
