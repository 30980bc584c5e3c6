#!/bin/bash
sed -i 's|return .*|return (ordered[middle] + ordered[~middle]) / 2|' stats.py
