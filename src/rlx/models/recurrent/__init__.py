"""The recurrent layers of hybrid models, such as Qwen3.5's gated delta rule and Nemotron-H's Mamba-2."""
