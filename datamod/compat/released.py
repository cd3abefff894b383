"""Support for users' subclasses that were written against an earlier release."""


def alias_underscored(cls: type, name: str) -> None:
    """Make `name` and `_name` one method of a new subclass, whichever of them it overrides."""
    spellings = {name, f"_{name}"}
    nearest = next(vars(base) for base in cls.__mro__ if spellings & vars(base).keys())
    for missing in spellings - nearest.keys():
        (defined,) = spellings - {missing}
        if callable(getattr(cls, defined)):
            setattr(cls, missing, nearest[defined])
