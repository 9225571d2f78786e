"""Examples and Arrow tables -> flat columns -> padded or packed rows."""
