"""The values that rlx fills in, for each option, preset and shipped recipe.

defaults.json holds them as they were when each first appeared. `python -m tests.stored_runs.defaults` adds those that
it lacks, and changes no other.
"""

import json
from pathlib import Path

from rlx.config.history import CHANGES, Added, Changed, Moved
from rlx.config.identity import is_compared
from rlx.config.recipes import recipe_values
from rlx.config.schema import GROUPS, LOGGERS, NAMED, Config, flatten, to_dict
from rlx.config.store import CONF_DIR, SHIPPED, group_options, preset_values
from rlx.config.upgrades import config_version, generic_key, is_kept, with_current_paths
from rlx.config.yaml_files import read_yaml

RECORDED = Path(__file__).with_name("defaults.json")


def current_defaults():
    def of(schema, prefix):
        return flatten(to_dict(schema()), prefix)

    defaults = {"every run": {key: value for key, value in of(Config, "").items() if key not in GROUPS}}
    defaults["a source"] = of(NAMED["data.sources"], "data.sources.NAME.")
    defaults["a reward"] = of(NAMED["rewards"], "rewards.NAME.")
    defaults |= {f"logger={name}": of(schema, f"logger.{name}.") for name, schema in LOGGERS.items()}
    for group, options in GROUPS.items():
        for name in group_options(group):
            schema = options.get(name) or options[read_yaml(CONF_DIR / group / f"{name}.yaml")["defaults"][0]]
            defaults[f"{group}={name}"] = of(schema, f"{group}.") | flatten(preset_values(group, name), f"{group}.")
    for path in sorted(SHIPPED.glob("recipes/*.yaml")):  # the rest of a recipe may change under a run
        values = flatten(recipe_values([path.stem]))
        trains = not path.stem.startswith("eval")
        defaults[f"recipe={path.stem}"] = {key: values[key] for key in values if is_compared(key, trains=trains)}
    return defaults


def missing_lines(recorded, current):
    """What rlx.config.history has yet to say, as the lines to append to it."""
    for name in recorded.keys() - current.keys():
        yield f"{name} is gone, and stored runs name it. Put it back."
    for name in current.keys() - recorded.keys():
        yield f"{name} is new. Run `python -m tests.stored_runs.defaults`."
    for name in recorded.keys() & current.keys():
        before, version = with_current_paths(recorded[name]["values"]), recorded[name]["version"]
        compare = _recipe_lines if name.startswith("recipe=") else _option_lines
        yield from compare(before, current[name], version)
    values = [(generic_key(key), value) for option in current.values() for key, value in option.items()]
    for key, default in {change.key: change.default for change in CHANGES if not isinstance(change, Moved)}.items():
        if (key, default) not in values and default != {}:
            yield f"The last line about {key} gives it the default {default!r}, which it does not have."


def _option_lines(before, now, version):
    added = {change.key: change.earlier for change in CHANGES[version:] if isinstance(change, Added)}
    for key in before.keys() - now.keys():
        yield f"{key} is gone, and stored runs and recipes hold it. Put it back."
    for key, value in now.items():
        if key not in before and generic_key(key) not in added:
            yield f"Added({generic_key(key)!r}, default={value!r}, earlier=THE VALUE THAT BEHAVES AS BEFORE)"
            continue
        earlier = before[key] if key in before else added[generic_key(key)]
        if earlier == value or is_kept(key, earlier, value, version=version, in_recipe=False):
            continue
        if key.endswith("_target_"):
            yield f"Moved({earlier!r}, {value!r})"
        else:
            yield f"Changed({generic_key(key)!r}, default={value!r}, earlier={earlier!r})"


def _recipe_lines(before, now, version):
    """Where a recipe gains or loses a key, the other value is a default that depends on its options."""
    for key in before.keys() | now.keys():
        if key in before and key in now and before[key] == now[key]:
            continue
        lines = [line for line in CHANGES[version:] if isinstance(line, Changed) and line.key == generic_key(key)]
        has_earlier = any(line.earlier == before.get(key, line.earlier) for line in lines)
        has_default = any(line.in_recipe and line.default == now[key] for line in lines) if key in now else True
        if not (has_earlier and has_default):
            default, earlier = (repr(values[key]) if key in values else "THE OPTION'S" for values in (now, before))
            yield f"Changed({generic_key(key)!r}, default={default}, earlier={earlier}, in_recipe={key in now})"


if __name__ == "__main__":
    recorded = json.loads(RECORDED.read_text()) if RECORDED.exists() else {}
    for name, values in current_defaults().items():
        recorded.setdefault(name, {"version": config_version(), "values": values})
    entries = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in recorded.items())
    RECORDED.write_text(f"{{\n{entries}\n}}\n")
