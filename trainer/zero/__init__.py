"""What deepspeed_engine.py needs around its step: its settings, its start, and the sharded state."""
