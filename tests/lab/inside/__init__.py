"""Tests that need a working KVM. Their files are named so that only the lab collects them."""
