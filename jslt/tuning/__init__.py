"""Host loops over compiled windows that find the mode and steer the samplers."""
