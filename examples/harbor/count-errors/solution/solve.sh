#!/bin/sh
grep -c ' 5..$' requests.txt > errors
