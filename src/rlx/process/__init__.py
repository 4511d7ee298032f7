"""Objects in other processes, called as if they were here.

An engine's virtualenv has only the engine's packages, so what a worker imports from here needs no dependency of rlx.
"""
