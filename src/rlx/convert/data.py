"""This module translates the data sets, their prompts, the environment, and the length of the run."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rlx.convert.gym import translate_gym
from rlx.convert.recipe import Recipe
from rlx.convert.source import Source

# NeMo-RL's names, with where each lies on the hub, its usual split, and that split's rows.
_KNOWN = {
    "OpenMathInstruct-2": ("nvidia/OpenMathInstruct-2", "train_1M", 1_000_000),
    "DAPOMath17K": ("BytedTsinghua-SIA/DAPO-Math-17k", "train", None),
    "DAPOMathAIME2024": ("BytedTsinghua-SIA/AIME-2024", "train", None),
    "DeepScaler": ("agentica-org/DeepScaleR-Preview-Dataset", "train", None),
    "AIME2024": ("HuggingFaceH4/aime_2024", "train", None),
    "AIME2026": ("MathArena/aime_2026", "train", None),
    "gsm8k": ("openai/gsm8k:main", "train", 7473),
}
_OLD_PATHS = {
    "train": ("train_jsonl_fpath", "train_data_path"),
    "validation": ("validation_jsonl_fpath", "val_data_path"),
}
_OLD_KEYS = ("dataset_name", "input_key", "output_key", "prompt_file", "system_prompt_file", "processor", "env_name")
_PROCESSORS = (None, "math_hf_data_processor", "math_data_processor", "nemo_gym_data_processor")
_UNREACHED = 1_000_000  # NeMo-RL's way to say that epochs end the run


@dataclass(frozen=True)
class DataSet:
    """This is one of NeMo-RL's data sets, in rlx's terms."""

    where: str
    rows: int | None
    keys: dict[str, Any]  # rlx's, for reading it
    env: str
    held_out: float
    repeat: int


def translate(source: Source, recipe: Recipe) -> None:
    train, validation = (_data_sets(source, recipe, split) for split in ("train", "validation"))
    if not train:
        if not recipe.missing:
            recipe.missing.append("Training data: the config has no data.train.")
        return
    _environment(source, recipe, {data_set.env for data_set in (*train, *validation)})
    every = max(source.take("grpo.val_period", 10), 0)
    ends = [source.take(f"grpo.val_at_{end}") for end in ("start", "end")]
    validates = bool(every or any(ends)) and bool(validation or any(data_set.held_out for data_set in train))
    context = recipe.values["model.max_seq_len"] or 0
    if (longest := source.take("data.max_input_seq_length", context)) < context:
        recipe.leave("data.max_input_seq_length", longest, "rlx skips only prompts that fill model.max_seq_len.")
    recipe.set("data", shuffle=source.take("data.shuffle", True))
    for number, data_set in enumerate(train):
        section = "data" if len(train) == 1 else f"data.sources.set{number + 1}"
        validation_set = validation[number] if validates and number < len(validation) else None
        fraction = data_set.held_out if validates and not validation_set else 0.0
        recipe.set(
            section,
            train=data_set.where,
            validation=validation_set and validation_set.where,
            validation_fraction=fraction,
        )
        if recipe.choices["env"] != "gym":  # Gym takes its rows as they are
            recipe.set(section, **data_set.keys)
        if validation_set and validation_set.keys != data_set.keys:
            recipe.leave(
                "data.validation", validation_set.keys, "it is read with the keys and prompts of the training set."
            )
    surplus = validation[len(train) :] if validates else []
    for data_set in surplus:
        recipe.leave("data.validation", data_set.where, "a source has one validation set. Use algorithm=eval for more.")
    if len(train) > 1:
        recipe.differences.append("The sources get equal shares, where NeMo-RL joins them. Set their `weight` keys.")
    _validation(source, recipe, validation[0].repeat if validation else 1)
    if validates:
        recipe.set("run", validate_every=every)
    else:
        recipe.values = {key: value for key, value in recipe.values.items() if not key.startswith("validation.")}
    _length(source, recipe, train)


def _data_sets(source: Source, recipe: Recipe, split: str) -> list[DataSet]:
    entries, shared = source.take(f"data.{split}", []), source.take("data.default", {})
    old_paths = [source.take(f"data.{name}") for name in _OLD_PATHS[split]]
    if old := next((path for path in old_paths if path), None):
        entries = {"data_path": old}
        if source.peek("data.dataset_name") == "ResponseDataset":  # NeMo-RL 0.5 has one set's keys directly under data
            entries |= {name: source.take(f"data.{name}") for name in _OLD_KEYS}
    data_sets = []
    for entry in entries if isinstance(entries, list) else [entries]:
        settings = shared | {key: value for key, value in entry.items() if value is not None}
        if data_set := _data_set(source, recipe, split, settings):
            data_sets.append(data_set)
    return data_sets


def _data_set(source: Source, recipe: Recipe, split: str, entry: dict[str, Any]) -> DataSet | None:
    name = entry.pop("dataset_name", None)
    where = entry.pop("data_path", None)
    chosen = entry.pop("split", None)
    rows = None
    if (processor := entry.pop("processor", None)) not in _PROCESSORS:
        reason = ": rlx trains on text only" if "vlm" in processor else ""
        recipe.missing.append(f"The data processor {processor}{reason}.")
        return None
    if name in _KNOWN:
        hub, usual, count = _KNOWN[name]
        where = f"{hub}@{chosen or usual}"
        rows = count if chosen in (None, usual) else None
    elif name not in (None, "ResponseDataset", "NemoGymDataset"):
        recipe.missing.append(f"The data set {name}. Save its rows as JSONL, and name that in data.{split}.data_path.")
        return None
    elif where and (file := source.file(where)) and file.suffix == ".jsonl":
        with file.open("rb") as lines:
            rows = sum(not line.isspace() for line in lines)
    elif where:
        where += (f":{entry.pop('subset')}" if entry.get("subset") else "") + (f"@{chosen}" if chosen else "")
    elif not where and split == "validation":
        return None
    keys = {"prompt_key": entry.pop("input_key", None), "answer_key": entry.pop("output_key", None)}
    if name == "ResponseDataset" and not all(keys.values()):
        recipe.differences.append("rlx finds the columns by their usual names, where NeMo-RL takes input and output.")
    template, system = (
        _text(source, recipe, key, entry.pop(key, None)) for key in ("prompt_file", "system_prompt_file")
    )
    try:
        keys |= {"prompt_template": template and template.format("{prompt}"), "system_prompt": system}
    except (IndexError, KeyError, ValueError):
        recipe.missing.append("A prompt_file that has one {} for the prompt, and all other braces doubled.")
    if (size := entry.pop("split_validation_size", 0)) >= 1 and not rows:
        recipe.leave(f"data.{split}.split_validation_size", size, "1% is held out. Set data.validation_fraction.")
    env, repeat = entry.pop("env_name", "math"), entry.pop("repeat", 1)
    for key in sorted(entry.keys() - {"seed", "download_dir"}):
        recipe.leave(f"data.{split}.{key}", entry[key], "rlx has no such setting for a data set.")
    if size < 1:
        held_out = size
    elif rows:
        held_out = size / rows
    else:
        held_out = 0.01
    return DataSet(where or "???", rows, keys, env, held_out, repeat)


def _text(source: Source, recipe: Recipe, key: str, name: str | None) -> str | None:
    if name and not source.file(name):
        recipe.missing.append(f"The file {name} of {key}. Convert from the root of NeMo-RL's checkout.")
    return file.read_text(encoding="utf-8") if name and (file := source.file(name)) else None


def _environment(source: Source, recipe: Recipe, names: set[str]) -> None:
    blocks = source.peek("env", {})
    for name in blocks.keys() - names - {"nemo_gym"}:
        if isinstance(blocks[name], dict):  # that of an environment which no data set names
            source.take(f"env.{name}")
    if source.take("env.should_use_nemo_gym") or "nemo_gym" in names:
        translate_gym(source, recipe)
    elif names == {"reward_model"}:
        recipe.choices["env"] = "prompts"
        recipe.set("rewards.preference", model=source.take("env.reward_model")["model_name"])
    elif names == {"math"}:
        source.take("env.nemo_gym")
        if (grader := source.take("env.math.math_verify_impl", "hf_math_verify")) != "hf_math_verify":
            recipe.leave("env.math.math_verify_impl", grader, "rlx grades with math-verify, which gives 0 or 1.")
    else:
        recipe.missing.append(
            f"The environment {', '.join(sorted(names - {'math'}))}. Write it as docs/environments.md shows."
        )


def _validation(source: Source, recipe: Recipe, repeat: int) -> None:
    samples = source.take("grpo.val_num_generations_per_prompt", 1) * repeat
    max_samples = source.take("grpo.max_val_samples")
    recipe.set("validation", max_prompts=max_samples and max(max_samples // repeat, 1))
    recipe.set("validation", samples_per_prompt=samples if recipe.values.get("validation.temperature") else 1)


def _length(source: Source, recipe: Recipe, train: list[DataSet]) -> None:
    steps, epochs = source.take("grpo.max_num_steps", _UNREACHED), source.take("grpo.max_num_epochs", 1)
    repeat = _mean_repeat(train)
    ends_with_epochs = not source.peek("data.use_multiple_dataloader")  # several loaders never run out
    if ends_with_epochs and repeat is None:
        reason = "the sets are repeated unequally. Set run.epochs, which counts passes over all their rows."
        recipe.leave("grpo.max_num_epochs", epochs, reason)
    elif ends_with_epochs:
        recipe.set("run", epochs=epochs * repeat)
    if steps < _UNREACHED or "run.epochs" not in recipe.values:
        recipe.set("run", steps=steps)
        recipe.explicit.add("run.steps")  # beside run.epochs, it counts only if it is written


def _mean_repeat(train: list[DataSet]) -> float | None:
    """Return how often one of NeMo-RL's epochs holds a row, or None if that depends on sizes that are unknown."""
    repeats, sizes = [data_set.repeat for data_set in train], [data_set.rows or 0 for data_set in train]
    if len(set(repeats)) == 1:
        return repeats[0]
    return round(fmean(repeats, sizes), 4) if all(sizes) else None
