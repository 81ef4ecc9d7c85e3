# Packs the tree that packaging/build has staged. The programs are already stripped.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
# This pattern for file names must be expanded once for each package, so it needs %%define. With
# %%global, steprun and steprun-slurm would be written to one file.
%define _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: steprun
Version: %{program_version}
Release: 1
Summary: Per-step task launcher for GPU clusters
License: MIT
Requires(post): coreutils

%description
steprun starts the tasks of a job step, each on exactly the CPUs and GPUs
that the request and the site's policy give it, or starts nothing and says
why. It takes srun's flags, and runs inside Slurm, PBS, LSF,
Grid Engine, HTCondor, Flux or a container, or with no resource manager.

%package slurm
Summary: Strict GPU bindings and inheritance for Slurm's srun
Requires: steprun = %{version}-%{release}

%description slurm
With this plugin in plugstack.conf, srun refuses a GPU binding that does not
fit its step, and obeys the GPU inheritance mode of steprun's config.

%install
cp -a %{staged}/. %{buildroot}

%post
systemd-tmpfiles --create steprun.conf 2>/dev/null || install -d -m 1777 /run/steprun
# Only a first installation enables the socket, so that an upgrade keeps a site's choice.
if [ ! -e /var/lib/steprun/helper-enabled-once ] && systemctl --no-reload enable steprun-helper.socket; then
    install -D -m 644 /dev/null /var/lib/steprun/helper-enabled-once
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    ! systemctl --quiet is-enabled steprun-helper.socket || systemctl start steprun-helper.socket
    systemctl try-restart steprun-helper.service
fi || :

%preun
if [ "$1" = 0 ]; then
    systemctl disable --now steprun-helper.socket steprun-helper.service
    rm -rf /var/lib/steprun
fi || :

%files
%dir /etc/steprun
%config(noreplace) /etc/steprun/config.toml
/usr/bin/*
/usr/lib/systemd/system/steprun-helper.*
/usr/lib/systemd/system/user@.service.d/steprun.conf
/usr/lib/tmpfiles.d/steprun.conf
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/steprun
%doc /usr/share/man/*/*
%license /usr/share/licenses/steprun

%files slurm
/usr/lib64/slurm/steprun.so
