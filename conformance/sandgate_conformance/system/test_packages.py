"""Packages from the machine's ordinary index, on every backend."""

import pytest

from sandgate.errors import InvalidRequestError, PackageUnavailableError

TABULATE = "import tabulate\ntabulate.__version__"


@pytest.mark.slow
def test_import_names_and_requirements_are_installed(make):
    executor = make(packages=["*", "json", "os.path", "bs4", "tabulate==0.8.10", "dateutil.*"])
    assert executor("import bs4\nbs4.BeautifulSoup('<p>hi</p>', 'html.parser').p.text").output == "hi"
    assert executor("from dateutil import parser\nparser.parse('3 May 2020').month").output == 5
    assert executor(TABULATE).output == "0.8.10"
    assert executor("from importlib.metadata import version\nversion('tabulate')").output == "0.8.10"
    assert "tabulate==0.8.10" in executor.instructions


@pytest.mark.heavy_packages
def test_numpy_runs(make):
    executor = make(packages=["numpy.*"])
    code = "import numpy as np\nnp.linalg.solve(np.diag([2.0, 4.0]), np.array([2.0, 2.0])).tolist()"
    assert executor(code).output == [1.0, 0.5]


@pytest.mark.transport
@pytest.mark.needs("native_packages")
def test_a_compiled_package_runs(make):
    assert make(packages=["yaml"])("import yaml\nyaml.load('[1]', yaml.CSafeLoader)").output == [1]


@pytest.mark.transport
def test_packages_added_later_keep_the_variables_and_outlast_a_reset(make):
    executor = make()
    executor("kept = 7")
    executor.install_packages(["tabulate==0.8.10"])
    assert executor("import tabulate\nkept, tabulate.__version__").output == (7, "0.8.10")
    executor.reset()
    assert executor(TABULATE).output == "0.8.10"


@pytest.mark.slow
def test_another_version_replaces_the_first(make):
    executor = make(packages=["tabulate==0.9.0"])
    executor.install_packages(["tabulate==0.8.10"])
    assert executor(TABULATE).output == "0.8.10"
    assert executor("from importlib.metadata import version\nversion('tabulate')").output == "0.8.10"


def test_a_package_that_cannot_be_had_fails_the_constructor(bare):
    with pytest.raises(PackageUnavailableError, match="tabulate>9999"):
        bare(packages=["tabulate>9999"])


def test_a_failed_installation_loses_nothing(shared):
    shared("kept = 7")
    # This version has only a source package.
    with pytest.raises(PackageUnavailableError, match=r"docopt.*no wheel"):
        shared.install_packages(["docopt==0.6.2"])
    assert shared("kept").output == 7


@pytest.mark.client
@pytest.mark.parametrize("entry", ["a @ http://127.0.0.1/a.whl", "./folder", "--pre", "a\n--pre"])
def test_urls_paths_and_options_are_refused(shared, entry):
    with pytest.raises(InvalidRequestError, match="cannot be used as a package"):
        shared.install_packages([entry])
