"""Configs, parameter trees and pure forward functions. Internal: its names may change in any release."""
