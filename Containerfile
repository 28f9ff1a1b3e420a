# The operator's image. Job pods run it too, as an init container that hands them the supervisor.
# BASE is any glibc image whose `python3` is 3.11 or newer and can make a virtual environment.
ARG BASE=python:3.11-slim
FROM ${BASE}

# Where pip finds the dependencies, for a build behind a mirror or with no network.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX

ENV PATH=/opt/paceline/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENTRYPOINT ["paceline"]

COPY pyproject.toml constraints.txt src/paceline/installation/bundle.py /opt/paceline/build/
RUN set -e; cd /opt/paceline/build; \
    python3 -m venv /opt/paceline; \
    hash -r; \
    python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        > requirements.txt; \
    pip install --quiet --no-cache-dir -c constraints.txt -r requirements.txt; \
    pip uninstall --quiet --yes pip setuptools; \
    python3 bundle.py interpreter /opt/paceline/bundle; \
    echo /opt/paceline/src > "$(python3 -c 'import site; print(site.getsitepackages()[0])')/paceline.pth"; \
    printf '#!/opt/paceline/bin/python3\nfrom paceline.cli.main import main\nmain()\n' > ../bin/paceline; \
    chmod 755 ../bin/paceline

# The source comes last, so that a change to it rebuilds only these small layers. It is compiled
# now because the root is read-only later.
COPY src/paceline /opt/paceline/src/paceline
RUN set -e; chmod -R a+rX /opt/paceline/src; \
    python3 -m compileall -q --invalidation-mode unchecked-hash /opt/paceline/src; \
    python3 -m paceline.installation.bundle supervisor /opt/paceline/bundle

USER 65532:65532
