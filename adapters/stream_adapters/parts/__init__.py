"""The parts that methods are composed of. Each is written once."""
