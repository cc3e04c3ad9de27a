"""What deepspeed_engine.py needs around its step: the settings, the library, and the sharded state."""
