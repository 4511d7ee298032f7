"""A double of TensorRT-LLM, which cannot run without a GPU. It samples from a real model, and has the real one's traps.

As in the real one, the workers are actors of a Ray that the engine starts. Only their GPUs are pretended.
api.json lists the real signatures, as read in the published source. Whatever it lacks is refused here.
"""

import os

if leaked := [name for name in os.environ if name.startswith(("PMI_", "PMIX_", "MPI_", "OMPI_", "SLURM_"))]:
    raise ImportError(f"MPI_ERR_SPAWN: this process is taken for an MPI rank, because of {leaked}")

from tensorrt_llm.llm import AsyncLLM
from tensorrt_llm.sampling import SamplingParams

__all__ = ["AsyncLLM", "SamplingParams"]
__version__ = "double"
