"""Everything that depends on the insides of transformers: loading, running and saving its models."""
