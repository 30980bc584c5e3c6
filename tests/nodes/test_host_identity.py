import platform

from dsec_nodes.host import resources


def test_it_changes_with_the_cpu_and_the_kernel_but_not_with_the_clock_rate(tmp_path, monkeypatch):
    def identity(flags="sse avx", microcode=1, mhz=2000):
        lines = f"processor\t: 0\nmicrocode\t: {microcode}\ncpu MHz\t\t: {mhz}\nflags\t\t: {flags}"
        resources.CPUINFO.write_text(f"{lines}\n\n")
        return resources.identity()

    monkeypatch.setattr(resources, "CPUINFO", tmp_path / "cpuinfo")
    first = identity()
    assert identity(mhz=3000) == first
    assert identity(flags="sse") != first != identity(microcode=2)
    monkeypatch.setattr(platform, "release", lambda: "9.9")
    assert identity() != first
