def measure_error(*a: object) -> None:
    pass
