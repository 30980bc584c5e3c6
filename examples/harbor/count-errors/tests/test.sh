#!/bin/sh
[ "$(cat /srv/errors)" = 2 ] && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
