"""The ways to reach the engine, behind one interface."""
