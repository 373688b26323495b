"""The protocol that both ends of the wire share, and the transports that reach an engine."""
