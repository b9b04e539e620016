import pytest

from dask_vmprovider.errors import ConfigurationError
from tests.environment.kit import load


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bootstrap": False, "pip": ["a"]}, "pip cannot be used with bootstrap=False"),
        ({"bootstrap": False, "package_sync": True}, "package_sync cannot be used"),
        ({"bootstrap": False, "env_vars": {"EXTRA_PIP_PACKAGES": "a"}}, "EXTRA_PIP_PACKAGES"),
        ({"docker_image": "a", "conda": ["b"]}, "conda cannot be used with docker_image"),
        ({"pip": ["a"], "package_sync_only": "b"}, "package_sync_only cannot be used with pip"),
        ({"package_sync": False, "package_sync_ignore": "a"}, "package_sync=False"),
        ({"docker_image": "--privileged a"}, "must name an image"),
        ({"package_sync_ignore": "d*"}, "leaves out dask"),
        ({"package_sync_ignore": "a", "package_sync_only": "a"}, "leaves out a"),
        ({"package_sync_only": "a==1"}, "bare names"),
        ({"pip": "absent.txt"}, "does not exist"),
        ({"env_vars": {"EXTRA_CONDA_PACKAGES": "'a"}}, "Check its quotes"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        load(**options)


def test_options_are_read_as_people_write_them():
    assert load(pip="a>=1,<2, b[x,y],c").pip == ("a>=1,<2", "b[x,y]", "c")
    assert load(docker_image="ghcr.io/a/b@sha256:0f\n").docker_image == "ghcr.io/a/b@sha256:0f"
    assert load().syncs_packages
    assert not load(conda=["a"], pip=["b"]).syncs_packages


def test_options_that_may_hold_a_login_stay_out_of_the_repr():
    assert "hunter2" not in repr(load(pip=["git+https://jo:hunter2@example.com/a"]))
    assert "hunter2" not in repr(load(docker_image="a", docker_args="-e KEY=hunter2"))
