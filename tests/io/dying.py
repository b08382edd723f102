import itertools
from unittest import mock

import pytest

from jslt.io.checkpoints import Checkpoint


class Died(BaseException):
    pass


def die_after(looks, call):
    """Make the call, save its state after that many looks, and then end it."""
    count = itertools.count()
    die_when(lambda _: next(count) == looks, call)


def die_when(due, call):
    """The same, at the first look whose `snapshot` function is `due`."""
    save = Checkpoint._offer

    def at_a_look(self, snapshot, last=False):
        if due(snapshot):
            self.due = 0
            save(self, snapshot)
            raise Died

    with mock.patch.object(Checkpoint, "_offer", at_a_look), pytest.raises(Died):
        call()
