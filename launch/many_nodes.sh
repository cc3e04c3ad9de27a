#!/usr/bin/env bash
# Run the same line on every node. Arguments go to MODULE, which is trainer.pretrain unless it is set
# to trainer.sft; the paths must be shared.
#   NODES=2 HEAD=node1 launch/many_nodes.sh --shards_index I --tokenizer_dir T --output_dir O
# HEAD is the name of any one node, on whose PORT (29400) the others find it. The variables in
# torchrun.sh apply.
set -eu
: "${NODES:?set it to the number of nodes}" "${HEAD:?set it to the name of one of the nodes}"
exec "$(dirname "$0")/torchrun.sh" --nnodes "$NODES" --rdzv-backend c10d --rdzv-id shardloop \
    --rdzv-endpoint "$HEAD:${PORT:-29400}" -m "${MODULE:-trainer.pretrain}" "$@"
