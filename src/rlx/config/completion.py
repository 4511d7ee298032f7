"""This module sets up tab completion in bash.

Hydra finds the completions, but its script for the shell cannot call `python -m`.
"""

from collections.abc import Sequence

from rlx.errors import UserError

_SCRIPTS = {
    "install=bash": """\
_rlx_completion() {
    [[ ${COMP_WORDS[1]} == -m && ${COMP_WORDS[2]} == rlx ]] || return
    local line=${COMP_LINE:0:COMP_POINT}
    COMPREPLY=($(COMP_LINE="rlx${line#* rlx}" "${COMP_WORDS[0]}" -m rlx -sc query=bash 2>/dev/null))
    if [[ ${COMPREPLY[0]} == *[.=/] ]]; then compopt -o nospace 2>/dev/null; fi
}
COMP_WORDBREAKS=${COMP_WORDBREAKS//=}
complete -o default -F _rlx_completion python python3""",
    "uninstall=bash": "complete -r python python3\nunset -f _rlx_completion",
}


def completion_script(arguments: Sequence[str]) -> str:
    """Return what the shell evaluates for `-sc install=bash` or `-sc uninstall=bash`."""
    if not (script := _SCRIPTS.get(" ".join(arguments))):
        raise UserError('rlx has completions for bash only. Run: eval "$(python -m rlx -sc install=bash)"')
    return script
