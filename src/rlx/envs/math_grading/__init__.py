"""This package grades for `env=math`.

Only `values` and `comparison` use sympy, and only the grader's process imports them.
"""
