"""Rewrites that leave a model as it is, so that its spellings end up equal."""

from dataclasses import replace

from nightloop.models.fields import SettingError
from nightloop.models.setting import LayerLoop, Loop, TimeLoop
from nightloop.models.specs.frame import MAX_ITEMS


def in_order_of_execution(loop: LayerLoop) -> LayerLoop:
    """Renumber the layers in the order in which they first run, and sort the groups."""
    number = {layer: index for index, layer in enumerate(dict.fromkeys(loop.execution), 1)}
    return replace(
        loop,
        slots={slot: tuple(items[layer - 1] for layer in number) for slot, items in loop.slots.items()},
        share={
            resource: tuple(sorted(tuple(sorted(number[layer] for layer in group)) for group in groups))
            for resource, groups in loop.share.items()
        },
        execution=tuple(number[layer] for layer in loop.execution),
    )


def joined(loops: list[Loop]) -> tuple[Loop, ...]:
    """Neighbouring loops as one, wherever that is the same model."""
    result: list[Loop] = []
    for loop in loops:
        match result[-1:], loop:
            case [TimeLoop() as first], TimeLoop():
                result[-1] = TimeLoop(first.items + loop.items)
            case [LayerLoop() as first], LayerLoop() if _can_join(first, loop):
                result[-1] = _concatenated(first, loop)
            case _:
                result.append(loop)
    for loop in result:
        if _longest_body(loop) > MAX_ITEMS:
            rule = f"a slot has over {MAX_ITEMS} items (neighbouring loops count as one)"
            raise SettingError("forward", rule, "Use fewer different items.")
    return tuple(result)


def _can_join(first: LayerLoop, second: LayerLoop) -> bool:
    alike = (first.residual, first.untied, list(first.slots)) == (second.residual, second.untied, list(second.slots))
    alike &= first.extras == second.extras and "brain" not in first.extras
    return alike and first.residual_spec.one_stream and not (first.injection or second.injection)


def _concatenated(first: LayerLoop, second: LayerLoop) -> LayerLoop:
    def shifted(layers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(layer + first.depth for layer in layers)

    share = dict(first.share)
    for resource, groups in second.share.items():
        share[resource] = share.get(resource, ()) + tuple(map(shifted, groups))
    slots = {slot: items + second.slots[slot] for slot, items in first.slots.items()}
    return replace(first, slots=slots, share=share, execution=first.execution + shifted(second.execution))


def _longest_body(loop: Loop) -> int:
    if not isinstance(loop, LayerLoop):
        return len(loop.items)
    return max(len({item.path for item in items}) for items in loop.slots.values())
