"""The PowerShell module, under PowerShell 7."""

import subprocess

import pytest

from tests.compatibility.surface import assert_recorded
from tests.lab import dotnet

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


@pytest.fixture
def run(tool, cluster, tmp_path, word):
    tool("dotnet"), tool("mono"), dotnet.build()

    def run(script):
        start = f"$ErrorActionPreference = 'Stop'; $n = '{word}'\nImport-Module $args[0]\n"
        (file := tmp_path / "script.ps1").write_text(start + script)
        quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
        done = subprocess.run(
            [
                tool("pwsh"),
                "-NoProfile",
                "-NonInteractive",
                file,
                dotnet.FOLDER / "PowerShell/Waypost",
            ],
            env=dotnet.environment() | quiet | {"WAYPOST_SERVER": cluster.alpha.address},
            capture_output=True,
            text=True,
        )
        assert not done.returncode and not done.stderr, done.stderr
        return done.stdout.replace(word, "N").splitlines()

    return run


def test_queues_are_created_found_changed_cleared_and_removed(run):
    script = r"""
        $queue = New-MsmqQueue -Name $n -Label 'Café' -Transactional -QueueQuota 64
        "$($queue.QueueName) $($queue.Label) $($queue.Transactional) $($queue.QueueQuota)"
        "$n-a", "$n-b" | New-MsmqQueue -QueueType Public | ForEach-Object QueueName
        $queue | Send-MsmqQueue -Body x -Transactional | Out-Null
        (Get-MsmqQueue "$n*" | Sort-Object Transactional).MessageCount -join ' '
        (Get-MsmqQueue -Name $n | Set-MsmqQueue -Journaling $true -Label New).Journaling
        (Get-MsmqQueue "alpha\private$\$n" -QueueType Private).Label
        New-MsmqQueue $n -ErrorAction SilentlyContinue -ErrorVariable failed
        $failed[-1].Exception.MessageQueueErrorCode
        Remove-MsmqQueue -InputObject $queue -WhatIf
        (Clear-MsmqQueue -InputObject $queue).MessageCount
        Get-MsmqQueue "$n*" | Remove-MsmqQueue
        @(Get-MsmqQueue "$n*").Count
        (Get-MsmqQueue -QueueType SystemDeadLetter).QueueName
    """
    printed = run(script)
    assert printed.pop(7).startswith("What if")
    assert printed == [
        *["private$\\N Café True 64", "N-a", "N-b", "0 0 1", "True", "New", "QueueExists"],
        *["0", "0", "DeadLetter$"],
    ]


def test_messages_are_sent_peeked_at_and_received(run):
    script = r"""
        $queue = New-MsmqQueue $n -Journaling
        $sent = Send-MsmqQueue -Name ".\private$\$n" -Body one -Label L -Recoverable
        New-MsmqMessage 2 -ResponseQueuePath $queue.Path |
            Send-MsmqQueue -Name $queue.Path | Out-Null
        $queue | Send-MsmqQueue -MessageObject (New-MsmqMessage three) | Out-Null
        ($queue | Receive-MsmqQueue -Peek -Count 5 -RetrieveBody).Body -join ' '
        $first = $queue | Receive-MsmqQueue -Count 3 -Timeout 1000 | Select-Object -First 1
        ($first.Id -eq $sent.Id), $first.Label, $queue.MessageCount,
            $queue.JournalMessageCount -join ' '
        ($queue | Receive-MsmqQueue -Count 5).Count
        @($queue | Receive-MsmqQueue -Timeout ([timespan]::FromMilliseconds(10))).Count
        (Get-MsmqQueue $n -Journal).MessageCount
    """
    assert run(script) == ["one 2 three", "True L 2 1", "2", "0", "3"]


def test_rights_are_allowed_denied_and_removed(run):
    script = r"""
        $queue = New-MsmqQueue $n
        $queue | Set-MsmqQueueACL -UserName 'SHOP\bob', eve -Allow ReceiveMessage, WriteMessage |
            Out-Null
        $queue | Set-MsmqQueueACL -UserName eve -Deny DeleteQueue -Remove WriteMessage | Out-Null
        $queue | Set-MsmqQueueACL -UserName Everyone -Remove FullControl | Out-Null
        $queue | Get-MsmqQueueACL | Where-Object AccountName -match 'bob|eve' |
            ForEach-Object { "$($_.AccountName) $($_.AccessType) $([int] $_.Right)" }
    """
    assert run(script) == ["SHOP\\bob Allow 7", "eve Allow 3", "eve Deny 65536"]


def test_the_cmdlets_and_their_parameters_are_as_recorded(run):
    script = """
        $common = [Management.Automation.PSCmdlet]::CommonParameters
        foreach ($command in Get-Command -Module Waypost) {
            $command.Parameters.Keys | Where-Object { $_ -notin $common } |
                ForEach-Object { "$command -$_" }
        }
    """
    assert_recorded("powershell.txt", run(script))
