"""The work of training that counts as useful."""

from nightloop.models.layout import positions
from nightloop.models.setting import Setting
from nightloop.models.size import position_size, size


def useful_flops(setting: Setting, read: int, scored: int) -> float:
    """For each token read, forward and backward. Not the optimiser's, nor the head's and last MLP's on the prefix."""
    last = positions(setting.loops[-1], setting.root)[-1]
    unread = 2 * setting.head_width * setting.root["vocab_size"]
    if last.item.spec.slot == "M":
        unread += position_size(last, setting.root, read).flops
    return 3 * (size(setting, read).flops - unread * (1 - scored / read))
