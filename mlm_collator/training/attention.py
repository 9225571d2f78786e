from ..models.positions import first_position as first_position
