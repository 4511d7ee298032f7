"""This module reads a YAML file as its writer meant it, or says what YAML would have made of it."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import GrammarParseError
from omegaconf.grammar_parser import parse as parse_interpolation

from rlx.config import text
from rlx.config.limits import MAX_BYTES, Budget, check_brackets
from rlx.errors import UserError, first_line

_TAG = "tag:yaml.org,2002:"
_HOW_TO_QUOTE = "Put the text in single quotes, or on indented lines below `|-`."
KEEPING_A_DOLLAR = "${...} stands for the value of another key. To keep these characters as text, write \\${."


class _Loader(yaml.SafeLoader):
    """This YAML loader counts values as it parses them, and so stops before a deep file exhausts the stack."""

    def __init__(self, content: bytes, budget: Budget) -> None:
        super().__init__(content)
        self._budget = budget
        self._depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        if not (is_key and self.check_event(yaml.ScalarEvent)):
            self._budget.spend(self._depth)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


# YAML 1.1 takes 1e-6 for text. OmegaConf, like YAML 1.2, takes it for a number.
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
)


def yaml_files(paths: Iterable[Path]) -> list[Path]:
    """Return the paths that end in .yml or .yaml, in any letter case. Of two with one stem, the .yaml comes later."""
    found = [path for path in paths if path.suffix.lower() in (".yml", ".yaml")]
    return sorted(found, key=lambda path: (path.with_suffix(""), path.suffix == ".yaml"))


def parse_file(path: Path) -> yaml.Node | None:
    """Return the tree of a file that is within the limits, or None if it is empty."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES:,} bytes, which is the limit. Keep data in a file of its own.")
        loader = _Loader(content, Budget(str(path)))
        documents = []
        while loader.check_node():
            if (document := loader.get_node()) and document.value != "":
                documents.append(document)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path} is not valid UTF-8 YAML: {first_line(error)}, at position {error.position}. "
            "Save it as UTF-8, without control characters."
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two for an escape beyond Unicode
        raise UserError(f"{path} is not valid YAML: {_explain(error)}") from None
    if len(documents) > 1:
        raise UserError(
            f"{_file_and_line(path, documents[1])}: a second YAML document begins. Remove the `---` before it."
        )
    for document in documents:
        _measure(document, 0, Budget(str(path)))
    return documents[0] if documents else None


def _explain(error: Exception) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or not (mark := error.problem_mark):
        return first_line(error)
    description = ", ".join(part for part in (error.context, error.problem) if part)
    problem = f"line {mark.line + 1}: {description}\n{mark.get_snippet()}"
    source = mark.buffer or ""
    if space := re.search(r"^[ \w-]*:?\xa0", source, re.MULTILINE):
        line = source.count("\n", 0, space.start()) + 1
        return f"{problem}\nLine {line} has a no-break space, which YAML takes for text. Type a plain space there."
    if source[mark.pointer :].startswith("```"):
        return f"{problem}\nThat is a fence of Markdown. Remove the lines with ```."
    if "escape" in str(error.problem):
        return f"{problem}\nIn double quotes, a backslash begins an escape. {_HOW_TO_QUOTE}"
    if "'\\t'" in str(error.problem):
        return f"{problem}\nYAML takes no tab there. Use spaces."
    return (
        f"{problem}\nCheck the indentation. A text needs straight single quotes around it if it holds `: `, or begins "
        "with a sign such as { [ * or a quote."
    )


def _measure(node: yaml.Node, depth: int, budget: Budget) -> None:
    """An alias is the same node again, so this visits it as often as a reader of the values would."""
    if isinstance(node, yaml.ScalarNode):
        budget.spend(depth, node.value)
        for _ in range(node.value.count("${")):  # each stands for a value
            budget.spend(depth)
        if "${" in node.value:
            check_brackets(node.value, f"The text on line {node.start_mark.line + 1}")
    elif isinstance(node, yaml.SequenceNode):
        budget.spend(depth)
        for item in node.value:
            _measure(item, depth + 1, budget)
    else:
        budget.spend(depth, "".join(name.value for name, _ in node.value if isinstance(name, yaml.ScalarNode)))
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                _measure(name, depth + 1, budget)
            _measure(value, depth + 1, budget)


def _file_and_line(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def read_yaml(path: Path, section: str = "", *, interpolates: bool = True) -> Any:
    """Return the values of a file whose keys lie below `section` of the config."""
    if not (tree := parse_file(path)):
        return {}
    names = [name.value for name, _ in tree.value] if isinstance(tree, yaml.MappingNode) else []
    is_typed = not is_stored_config(names)
    return _Reader(path, is_typed=is_typed, interpolates=interpolates and is_typed).value(tree, section)


def is_stored_config(sections: Collection[Any]) -> bool:
    """A run's config.yaml holds the very texts that the run had. No person writes all of these sections."""
    return all(name in sections for name in ("endpoint", "checkpoint", "rollout", "logger", "rewards", "dry_run"))


def _may_stand_for_a_list(node: yaml.ScalarNode, key: str) -> bool:
    is_left_open = node.tag == f"{_TAG}null" or node.value == "???"
    return is_left_open or "${" in node.value or key.startswith("cluster.sbatch.")


class _Reader:
    """This reader turns a tree into values. Where a key takes text, the text stays as it was written."""

    def __init__(self, path: Path, *, is_typed: bool, interpolates: bool) -> None:
        self._path, self._is_typed, self._interpolates = path, is_typed, interpolates
        self._constructor = yaml.constructor.SafeConstructor()

    def value(self, node: yaml.Node, key: str, *, is_item: bool = False) -> Any:
        kind = text.text_kind(key)
        if isinstance(node, yaml.ScalarNode):
            if self._is_typed:
                self._check_text(node, key)
            if kind == "list" and not is_item and node.value and not _may_stand_for_a_list(node, key):
                raise self._error(node, f"{key} takes a list. Put the text in [ and ].")
            return self._scalar(node, key)
        if isinstance(node, yaml.SequenceNode) and (not kind or (kind == "list" and not is_item)):
            return [self.value(item, key, is_item=True) for item in node.value]
        if kind:
            found = "a list, for its [" if isinstance(node, yaml.SequenceNode) else "a mapping, for its { or its colon"
            raise self._error(node, f"{key} takes text, and YAML reads this as {found}. {_HOW_TO_QUOTE}")
        return self._mapping(node, key)

    def _mapping(self, node: yaml.Node, section: str) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        values: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        has_target = any(name_node.value == "_target_" for name_node, _ in node.value)
        is_users_reward = has_target and section.startswith("rewards.")
        for name_node, value_node in node.value:
            if name_node.tag == f"{_TAG}merge":
                for base in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(base, yaml.MappingNode):
                        raise self._error(name_node, "`<<` takes a mapping, such as `<<: *name`.")
                    inherited = self._mapping(base, section) | inherited
                continue
            name = self._name(name_node, section)
            key = f"{section}.{name}" if section else str(name)
            if name in values:
                raise self._error(name_node, f"{key} is set on line {lines[name]} too. Join the two, or remove one.")
            # An argument of the user's reward may have the name of a judge's key, such as `model`, and any type.
            is_users_argument = is_users_reward and name != "envs" and text.text_kind(key)
            values[name] = self.value(value_node, f"{section}._target_.{name}" if is_users_argument else key)
            lines[name] = name_node.start_mark.line + 1
        return inherited | values

    def _name(self, node: yaml.Node, section: str) -> str | int:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, f"YAML reads a list or a mapping here as the name of a key. {_HOW_TO_QUOTE}")
        if not node.style and "\xa0" in node.value:
            raise self._error(node, "YAML takes a no-break space for part of the key. Type plain spaces there.")
        if not node.style and text.is_in_curly_quotes(node.value):
            raise self._error(node, f"the key {node.value} is in curly quotes. Remove them.")
        is_number = not node.style and re.fullmatch(r"0|-?[1-9][0-9]{0,17}", node.value)  # such as a token's id
        return int(node.value) if is_number and not text.text_kind(f"{section}.{node.value}") else node.value

    def _scalar(self, node: yaml.ScalarNode, key: str) -> Any:
        kind, written = node.tag.removeprefix(_TAG), node.value
        if kind not in ("str", "int", "float", "bool", "null", "timestamp", "value", "merge"):
            raise self._error(node, f"YAML reads {node.tag} as a tag. {_HOW_TO_QUOTE}")
        if kind == "null":
            return None
        is_flag = kind == "bool" and key.startswith("cluster.sbatch.")
        # To YAML 1.1, 0123 is 83 and 1:00:00 is 3600. A key that takes a number still gets one from the text.
        is_other_base = ":" in written or (kind == "int" and re.match(r"[-+]?0[0-9_]", written))
        if kind in ("int", "float", "bool") and not is_other_base and (is_flag or not text.text_kind(key)):
            try:
                return self._constructor.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise self._error(node, f"{key} cannot be read as {kind}. Correct it, or put it in quotes.") from None
        if self._interpolates and "${" in written:
            try:
                parse_interpolation(written)
            except GrammarParseError:
                raise self._error(node, f"{key} cannot be read: {KEEPING_A_DOLLAR}") from None
        return written

    def _check_text(self, node: yaml.ScalarNode, key: str) -> None:
        written, source, end = node.value, node.start_mark.buffer or "", node.end_mark.pointer or 0
        if node.style == '"' and (cause := text.eaten_backslash(source[node.start_mark.pointer : end])):
            raise self._error(node, f"{key} is in double quotes, where {cause}. {_HOW_TO_QUOTE} Or double the \\.")
        if node.style in (None, "'") and (escape := text.unread_escape(key, written)):
            raise self._error(
                node,
                f"{key} holds a backslash and the letter {escape[1]}, since {escape} is an escape only in double "
                f"quotes. Use those. If you mean the two characters, write \\{escape} in them.",
            )
        if node.style:
            return
        if text.is_in_curly_quotes(written):
            raise self._error(node, f"{key} is in curly quotes, which would be part of it. Type straight ones.")
        if re.match(r"\w+:\xa0", written) or written != written.strip("\xa0"):
            raise self._error(node, "YAML takes a no-break space for part of the value. Type plain spaces there.")
        if written == "None" and text.text_kind(key):
            raise self._error(node, f"{key} would be the word None. Write null for no value, or 'None' for the word.")
        rest_of_line = re.split("[\r\n\0]", source[end : end + 200])[0]
        if text.is_cut_by_comment(key, written, rest_of_line):
            raise self._error(
                node, f"{key} is cut off at #, where a comment begins. {_HOW_TO_QUOTE} A comment may follow the quotes."
            )

    def _error(self, node: yaml.Node, message: str) -> UserError:
        return UserError(f"{_file_and_line(self._path, node)}: {message}")
