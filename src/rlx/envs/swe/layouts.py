"""Recognises data sets whose rows resemble SWE-bench's, but whose harnesses grade in ways that env=swe does not."""

from rlx.records import Row

# A column that gives each away.
_FOREIGN = {
    "expected_output_json": "R2E-Gym or SWE-Next",
    "parsed_commit_content": "R2E-Gym",
    "install_config": "SWE-rebench",
    "before_repo_set_cmd": "SWE-bench Pro",
    "test_cmds": "SWE-bench-Live",
    "f2p_tests": "Multi-SWE-bench",
    "f2p_script": "Scale-SWE",
    "f2p_patch": "Scale-SWE",
}
_SUPPORTED = "Use SWE-bench, SWE-Gym or SWE-smith, or write the row in one of the layouts of docs/swe.md."


def refuse_foreign_layout(row: Row) -> None:
    for column, name in _FOREIGN.items():
        if row.get(column):
            raise ValueError(f"'{column}' marks a row of {name}, whose harness env=swe does not have. {_SUPPORTED}")
    if row.get("image_assets") not in (None, "", "{}", {}):
        raise ValueError(f"'image_assets' marks a row of SWE-bench Multimodal, which needs pictures. {_SUPPORTED}")
    if row.get("eval_type") not in (None, "", "pass_and_fail"):
        raise ValueError(
            f"eval_type is {row['eval_type']}, but env=swe takes only pass_and_fail: where a test that never ran "
            "counts as passed, ending the tests early would be rewarded. Remove the row."
        )


def is_swe_smith(row: Row) -> bool:
    """Its rows have no test patch, and their `patch` is the bug instead of the fix."""
    if str(row.get("repo")).startswith("swesmith/"):
        return True
    return "swesmith" in str(row.get("image_name")) or bool(row.get("image_name") and row.get("test_patch") is None)
