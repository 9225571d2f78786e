from ..models.outputs import target_positions as target_positions
