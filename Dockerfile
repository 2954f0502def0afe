FROM python:3.14-slim AS build
RUN python -m venv /opt/graphkiln
COPY . /source
RUN /opt/graphkiln/bin/pip install --no-cache-dir /source

FROM python:3.14-slim
RUN useradd --uid 10001 --create-home graphkiln && install -d -o graphkiln -m 700 /data
COPY --from=build /opt/graphkiln /opt/graphkiln
ENV PATH=/opt/graphkiln/bin:$PATH \
    GRAPHKILN_HOST=0.0.0.0 \
    GRAPHKILN_PORT=8000 \
    GRAPHKILN_DATA_DIR=/data \
    GRAPHKILN_LOG_FORMAT=json
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', int(os.environ['GRAPHKILN_PORT'])); \
c.request('GET', '/v2/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["graphkiln"]
CMD ["serve"]
