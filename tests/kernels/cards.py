from dataclasses import replace


def with_card(kernels, **changes):
    """The same kernels, on a card that differs in these fields."""
    card = replace(kernels.launch.card, **changes)
    return replace(kernels, launch=replace(kernels.launch, card=card))
