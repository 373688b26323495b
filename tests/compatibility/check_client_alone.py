"""What must hold where only restride-client is installed. `make check-client` makes such an environment."""

import pytest

import restride


def test_connecting_with_no_address_says_what_to_install():
    with pytest.raises(restride.Error, match="install") as refusal:
        restride.connect()
    assert refusal.value.reason == "ENGINE_NOT_INSTALLED"
