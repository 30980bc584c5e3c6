"""An emulated host, with cgroup v2 and a working /dev/kvm, in which tests are run by pytest."""
