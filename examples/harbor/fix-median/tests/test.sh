#!/bin/bash
python3 -m pytest -q /tests/test_stats.py && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
