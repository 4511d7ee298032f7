"""Running a transformers model over a forest of prefixes. Policies and the embedded engine share this."""

import logging

# Automodel brings torchao, which transformers then imports, and which complains of kernels that nothing here uses.
for _name in ("torchao", "torch.utils._pytree"):
    logging.getLogger(_name).setLevel(logging.ERROR)
