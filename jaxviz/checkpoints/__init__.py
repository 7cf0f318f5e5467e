"""Reading what a checkpoint holds from its headers: Orbax, safetensors and the hub."""
