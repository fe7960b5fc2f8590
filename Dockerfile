# Needs no --privileged and no capability: see docs/deploying.md.
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/codemode && /opt/codemode/bin/pip install --no-cache-dir '/source[http,otel]'

FROM python:3.13-slim
# pyseccomp loads libseccomp, to compile the syscall filter.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home codemode
COPY --from=build /opt/codemode /opt/codemode
ENV PATH=/opt/codemode/bin:$PATH
USER 10001
WORKDIR /home/codemode
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["codemode"]
CMD ["serve", "--host", "0.0.0.0"]
