# Inspect's checks need a default user other than root, and `adduser`. Without a working `ps`,
# those that look for processes which outlived a timeout would pass whatever happened.
FROM python
COPY --from=busybox /bin/busybox /usr/local/bin/ps
COPY --chmod=755 adduser /usr/local/sbin/
RUN adduser checker && install -d -o checker /work && sh -c 'ps aux; :' marker | grep -q marker
USER checker
WORKDIR /work
