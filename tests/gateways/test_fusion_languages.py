"""Each language of `/run_code`, on Debian's own compilers and interpreters."""

import pytest

import dsec
from dsec_gateways.sandbox_fusion.languages import LANGUAGES
from tests.gateways.gateway import ending, gateway, run_code
from tests.parity.rootfs import languages_tar

pytestmark = pytest.mark.slow

ECHO = {
    "python": "print(input())",
    "pytest": "def test_it():\n    assert 6 * 7 == 42",
    "bash": "read -r line; echo $line",
    "nodejs": "console.log(require('fs').readFileSync(0, 'utf8').trim())",
    "perl": "print scalar <STDIN>;",
    "ruby": "puts gets",
    "lua": "print(io.read())",
    # Its recursion needs more than the usual 8 MiB of stack.
    "cpp": """#include <iostream>
        int depth(int n) { return n ? 1 + depth(n - 1) : 0; }
        int main() { int n; std::cin >> n; std::cout << depth(n * 100000) / 100000 << "\\n"; }""",
    "go": 'package main\nimport "fmt"\nfunc main() { var n int; fmt.Scan(&n); fmt.Println(n) }',
    "rust": """fn main() {
        let mut line = String::new();
        std::io::stdin().read_line(&mut line).unwrap();
        print!("{}", line);
    }""",
    "java": """class Reader { int next() { return new java.util.Scanner(System.in).nextInt(); } }
        public class Main {
            public static void main(String[] a) { System.out.println(new Reader().next()); }
        }""",
}


@pytest.fixture(scope="module")
def url(cluster):
    with dsec.Client(cluster.url) as client:
        client.import_image(languages_tar(), "languages")
    with gateway(cluster, "--code-image", "languages") as process:
        yield process.url


@pytest.mark.parametrize("language", LANGUAGES)
def test_right_code_succeeds_and_nonsense_fails(url, language):
    limits = {"memory_limit_MB": 1024, "compile_timeout": 60}
    answer = run_code(url, ECHO[language], language, stdin="42\n", **limits)
    assert answer["status"] == "Success", answer
    printed = answer["run_result"]["stdout"]
    assert "1 passed" in printed if language == "pytest" else printed == "42\n"

    answer = run_code(url, ") nonsense (", language, **limits)
    failed = "compile_result" if LANGUAGES[language].compile else "run_result"
    status, code = ending(answer[failed])
    assert (answer["status"], status, code > 0) == ("Failed", "Finished", True)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_by_default_a_solution_can_import_the_usual_libraries(cluster):
    code = "import numpy, pandas, scipy.special, sortedcontainers, sympy; "
    code += "print(numpy.arange(4).sum())"
    with gateway(cluster, image=None) as process:
        assert run_code(process.url, code, memory_limit_MB=1024)["run_result"]["stdout"] == "6\n"
