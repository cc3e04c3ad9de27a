#!/usr/bin/env bash
# Trains on this machine, and restarts the ranks if one dies. Arguments go to MODULE, which is
# trainer.pretrain unless it is set to trainer.sft.
#   launch/one_node.sh --shards_index I --tokenizer_dir T --output_dir O
# The variables in torchrun.sh apply.
exec "$(dirname "$0")/torchrun.sh" --standalone -m "${MODULE:-trainer.pretrain}" "$@"
