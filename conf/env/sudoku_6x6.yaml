# Sudoku on a 6x6 grid. For a class of your own, write its `_target_` and its arguments in place of both lines.
defaults: [sudoku, _self_]
size: 6
