import ast
import subprocess
import sys

from tests.helpers import ROOT, make_jpeg, write_file

PACKAGE = ROOT / "platform" / "faultline"
CORE = ["images", "datasets", "models", "inspection", "evaluation"]
PLATFORM = ["storage", "registry", "cluster", "reporting", "workflows", "serving", "edge", "cli"]
LAYERS = [*CORE, *PLATFORM]  # a top-level module belongs to no layer, and any layer may import it


def iterate_imports():
    """Yields each import as (importing layer or top-level module, imported module)."""
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((layer, f"{node.module}.{alias.name}") for alias in node.names)


def test_layers_import_only_lower_layers():
    for layer, module in iterate_imports():
        if (
            layer in LAYERS
            and module.startswith("faultline.")
            and (target := module.split(".")[1]) in LAYERS
        ):
            assert LAYERS.index(target) <= LAYERS.index(layer), (layer, module)


def test_ray_and_mlflow_are_each_imported_by_one_layer():
    importers = {
        name: {layer for layer, module in iterate_imports() if module.split(".")[0] == name}
        for name in ("ray", "mlflow")
    }
    assert importers == {"ray": {"cluster"}, "mlflow": {"registry"}}


def test_core_does_not_import_the_config():
    forbidden = ("pydantic", "yaml", "faultline.config")
    assert not [
        (layer, module)
        for layer, module in iterate_imports()
        if layer in CORE and module.startswith(forbidden)
    ]


def test_core_runs_without_platform_libraries(tmp_path):
    for index in range(3):
        write_file(tmp_path / f"good/{index}.jpg", make_jpeg(seed=index))
    script = f"""
import sys
blocked = ["ray", "mlflow", "pydantic", "openvino", "sklearn", "duckdb", "matplotlib"]
sys.modules.update(dict.fromkeys(blocked))
import faultline
inspector = faultline.fit("{tmp_path}/good", views={{"tokens": 36}}, mrft={{"width": 16}})
inspector.save("{tmp_path}/model")
print(faultline.load("{tmp_path}/model").inspect("{tmp_path}/good/0.jpg").verdict)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout == "pass\n", process.stderr


def test_help_imports_no_large_library():
    script = (
        "import sys, faultline.cli.main; faultline.cli.main.build_parser();"
        "print({'numpy', 'torch', 'ray', 'mlflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_method_table_does_not_import_torch():
    script = "import sys, faultline.models.methods; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
