FROM python
RUN echo 'dev:x:1000:1000::/app:/bin/bash' >> /etc/passwd && install -d -o dev /app
WORKDIR /app
COPY --chown=1000:1000 stats.py .
