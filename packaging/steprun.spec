# Packs the tree that packaging/build has staged. The programs are already stripped.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm

Name: steprun
Version: %{program_version}
Release: 1
Summary: Per-step task launcher for GPU clusters
License: MIT
Requires(post): coreutils

%description
steprun starts the tasks of a job step, each on exactly the CPUs and GPUs
that the request and the site's policy give it, or starts nothing and says
why. It takes srun's flags, needs no daemon, and runs inside Slurm, PBS, LSF,
Grid Engine, HTCondor, Flux or a container, or with no resource manager.

%install
cp -a %{staged}/. %{buildroot}

%post
systemd-tmpfiles --create steprun.conf 2>/dev/null || install -d -m 1777 /run/steprun

%files
%dir /etc/steprun
%config(noreplace) /etc/steprun/config.toml
/usr/bin/*
/usr/lib/tmpfiles.d/steprun.conf
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/steprun
%doc /usr/share/man/*/*
%license /usr/share/licenses/steprun
