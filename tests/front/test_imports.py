"""No module imports itself by way of others. setup.cfg has the layers between packages."""

import graphlib

import grimp


def test_the_package_has_no_import_circle():
    # The graph has the imports inside functions, and those under TYPE_CHECKING.
    graph = grimp.build_graph("dask_vmprovider", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "dask_vmprovider.ui.widgets" in imports["dask_vmprovider.cluster.core"]
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError names the circle
